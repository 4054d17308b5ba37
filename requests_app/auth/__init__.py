"""Who is calling: API keys, browser tokens, staff logins, and what each may see."""
