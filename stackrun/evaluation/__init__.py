"""What the stored predictions support: intervals, the verdict, diagnostics, and checks on the data."""
