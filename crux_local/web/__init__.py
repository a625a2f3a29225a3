"""The Starlette app: pages, their JSON twins and the receiver routes."""
