"""The cheap checks that an audit arms, and that then run on every backward."""
