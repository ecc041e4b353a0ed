"""The models that a server offers, and how a request gets the backend for its `model`.

catalog    what the server needs of its models, the lookup of a name, and the case of one model
pool       several models, each loaded on first use and unloaded when idle or to make room
member     one of those: its loading and unloading, and what outlasts an unload
residency  decides which to load and which to unload
budget     sizes each model's KV cache, and counts the memory that the model takes
"""
