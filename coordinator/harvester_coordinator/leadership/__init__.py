"""Decides which of a site's coordinators leads. Only a site that is stored in PostgreSQL can have several."""
