"""Who answers the policy in a conversation."""
