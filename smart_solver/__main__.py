from smart_solver.cli import app

app(prog_name="smart-solver")
