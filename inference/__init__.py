"""From pixels to masks: matching photos, sharpening, and tracking through videos."""
