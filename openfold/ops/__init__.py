"""The network's heavy operations, their back ends, and the policy that runs them."""
