"""What each route does with a request's body."""
