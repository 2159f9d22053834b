"""Running a trained model on arrays, photos, directories and video."""
