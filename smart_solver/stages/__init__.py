"""The stages that need torch. `pipeline` checks their input first."""
