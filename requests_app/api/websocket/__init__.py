"""The websockets: /ws/v1/generate, which carries many requests at once, and the dashboard's."""
