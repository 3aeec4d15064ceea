max_tokens: {default: 1024, limit: 16000, floor: 64}
