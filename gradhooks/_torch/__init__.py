"""Every private torch name that gradhooks uses. Each has a test that fails when torch changes it."""
