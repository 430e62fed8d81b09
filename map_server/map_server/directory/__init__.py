"""Who is here: sessions, agents and scopes, in the database and in memory."""
