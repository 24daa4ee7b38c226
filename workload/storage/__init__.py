"""Ways of reaching storage, and the facts about it that a timing depends on."""
