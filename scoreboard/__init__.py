"""Our speed beside the peers', measured side by side: python -m scoreboard"""
