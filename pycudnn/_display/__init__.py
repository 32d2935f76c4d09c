"""Shows figures, tables and progress, in a terminal or on a page. Text is never read as markup or as escapes."""
