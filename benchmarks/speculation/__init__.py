"""`make bench ARGS=drafts`: Parkade's settings for speculation, beside plain decoding and llama-server's best."""
