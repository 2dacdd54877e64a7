version: v2
lint:
  use:
    - STANDARD
    - COMMENTS
  # The service's and the messages' names are fixed, and three methods take the same request.
  except:
    - SERVICE_SUFFIX
    - RPC_REQUEST_STANDARD_NAME
    - RPC_RESPONSE_STANDARD_NAME
    - RPC_REQUEST_RESPONSE_UNIQUE
breaking:
  use:
    - FILE
