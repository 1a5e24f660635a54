"""The model itself: loading it, one view of its two classes, and identifying it."""
