"""The websockets: /ws/v1/generate, which carries many requests at once, /v1/responses, and the dashboard's."""
