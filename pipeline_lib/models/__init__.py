"""Model families. `spec`, `locate` and `identity` need no torch; `registry` opens the rest."""
