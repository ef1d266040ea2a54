"""Names that both the integration and a run need. Every `ccwf check` imports this."""

PRINTED = "server_app.log"  # the file of the output with what the ServerApp has printed
