"""Tables of surrogates by attacks by victims: which runs to make, and what they add up to."""
