"""Stage two: tasks, recipes, batch loaders and the training loop. It never sees a test label."""
