"""These analyses are shared by layout assignment, the evaluator and the reports."""
