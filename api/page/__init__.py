"""The page at `/`: plain files, with no build step and nothing from outside."""
