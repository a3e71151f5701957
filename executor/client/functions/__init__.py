"""The application's functions, as the code calls them."""
