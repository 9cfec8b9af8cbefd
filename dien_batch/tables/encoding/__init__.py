"""From histories and features to the arrays that the model takes."""
