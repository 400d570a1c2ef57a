"""Our entries in verl's registries, and those of users."""
