"""What each distribution means: its log density, its support and its coordinates."""
