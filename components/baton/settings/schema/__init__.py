"""How a setting is declared, and how flags, variables and files become checked values."""
