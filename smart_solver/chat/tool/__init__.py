"""The Python tool: a served model runs code on the picture, in a sandbox."""
