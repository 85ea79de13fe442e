"""A saved model and audio or cached features -> scores."""
