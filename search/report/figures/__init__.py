"""Draw the report's figures. A `draw_` function returns None if its figure does not apply."""
