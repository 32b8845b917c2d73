"""Model evaluation: metrics, and the report that shows them."""
