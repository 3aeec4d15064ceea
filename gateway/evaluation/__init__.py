"""Runs a team's own cases through two routes, and says whether the cheaper one will do."""
