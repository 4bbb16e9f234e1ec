"""What tuning records, where that is kept, and how `compile` looks it up."""
