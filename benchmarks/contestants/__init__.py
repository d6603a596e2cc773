"""One module per library, so that a process loads only the library that it measures.

Peers get the openai SDK's aiohttp transport, which the SDK recommends for concurrency.
"""
