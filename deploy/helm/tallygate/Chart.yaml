apiVersion: v2
name: tallygate
description: An LLM gateway with budgets that hold and a ledger that loses nothing.
version: 0.1.0
appVersion: 0.1.0
# For a preStop hook that sleeps.
kubeVersion: ">=1.30.0-0"
