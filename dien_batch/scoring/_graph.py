"""The graph's inputs (int64) and outputs (float32) with their axes, all of them dynamic."""

INPUTS = {
    "history": ("users", "steps"),
    "lengths": ("users",),
    "candidates": ("users", "candidates"),
}
OUTPUTS = {
    "scores": ("users", "candidates"),
    "attention": ("users", "candidates", "steps"),
}
