"""The ops. Each has a package: public functions, checks, composed form, float64 reference, and cases."""
