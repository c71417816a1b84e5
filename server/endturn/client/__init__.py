"""Tools that know other servers over HTTP only."""
