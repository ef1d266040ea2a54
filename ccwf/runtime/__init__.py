"""The engine inside a job process: it runs a workflow's controller, and does what the controller asks for."""
