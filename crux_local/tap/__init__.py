"""`crux tap`: a relay that changes nothing, and a second process that records copies of what passes."""
