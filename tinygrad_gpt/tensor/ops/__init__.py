"""The ops. A primitive is a function on arrays with its derivative beside it, and all else is a formula of those."""
