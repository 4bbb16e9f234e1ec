"""Inlines the operators around an anchor into its loads and stores."""
