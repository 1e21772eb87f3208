"""The task and the policy in the forms that RLlib trains, and a trainer that has it do so."""
