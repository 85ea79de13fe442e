"""Label tables, published layouts and directories -> one validated table of clips."""
