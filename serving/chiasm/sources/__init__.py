"""Where media may come from: data URLs, the public web, and one local folder."""
