"""Optional packages that are absent or old."""
