"""Model endpoints: requests, replies, retries, pricing and structured output."""
