"""The actions of operators, each with its audit entry. The API, the admin and the commands all call these."""
