"""Facts about a module that layout assignment, the evaluator and the reports share."""
